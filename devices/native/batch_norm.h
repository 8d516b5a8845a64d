// Batch norm on [..., channels] in float32, with the residual and the ReLU that may follow it.
// Sums are taken over ranges that depend only on the shape, so any thread count gives one result.
#pragma once

#include <vector>

#include "threads.h"

namespace batch_norm {

// Views the values as lines of whole pixels, so that the inner loop is long even for few channels.
struct Lines {
  int64_t channels, size, width, parts;

  explicit Lines(const Floats& x)
      : channels(x.dimensions().back()),
        size(x.element_count()),
        width(channels * std::max<int64_t>(1, 256 / channels)),
        parts(std::clamp<int64_t>(size >> 15, 1, 64)) {}

  // Repeats a vector with a value for each channel to the width of a line.
  std::vector<float> tiled(const Floats& vector) const {
    std::vector<float> line(width);
    for (int64_t i = 0; i < width; i += channels)
      std::copy_n(vector.typed_data(), channels, &line[i]);
    return line;
  }

  // Calls line(offset, length) for each line of one part.
  template <typename Line>
  void of_part(int64_t n, Line line) const {
    Part own((size + width - 1) / width, parts, n);
    for (int64_t at = own.start * width; at < (own.start + own.length) * width; at += width)
      line(at, std::min(width, size - at));
  }

  // Returns two sums for each channel. add(offset, length, first, second) must add one line's terms
  // to the running sums `first` and `second`.
  template <typename Add>
  std::vector<double> sums(ffi::ThreadPool& pool, Add add) const {
    constexpr int kLinesInFloats = 32;  // lines summed in float before the sum moves to double
    std::vector<double> by_part(parts * 2 * channels), totals(2 * channels);
    for_each(pool, parts, [&](int64_t n) {
      std::vector<float> recent(2 * width);
      std::vector<double> earlier(2 * width);
      int count = 0;
      of_part(n, [&](int64_t at, int64_t length) {
        add(at, length, &recent[0], &recent[width]);
        if (++count % kLinesInFloats) return;
        for (int64_t i = 0; i < 2 * width; ++i) earlier[i] += recent[i], recent[i] = 0;
      });
      for (int64_t i = 0; i < 2 * width; i += channels)
        for (int64_t c = 0; c < channels; ++c)
          by_part[(2 * n + i / width) * channels + c] += earlier[i + c] + recent[i + c];
    });
    for (int64_t n = 0; n < parts; ++n)
      for (int64_t i = 0; i < 2 * channels; ++i) totals[i] += by_part[2 * n * channels + i];
    return totals;
  }
};

// Writes the means of x and of its square: [2, channels].
inline ffi::Error moments(ffi::ThreadPool pool, Floats x, FloatsOut result) {
  return guarded([&] {
    Lines lines(x);
    const float* values = x.typed_data();
    auto sums = lines.sums(pool, [=](int64_t at, int64_t length, float* sum, float* squares) {
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) {
        sum[i] += values[at + i];
        squares[i] += values[at + i] * values[at + i];
      }
    });
    for (size_t i = 0; i < sums.size(); ++i)
      result->typed_data()[i] = sums[i] / (lines.size / lines.channels);
  });
}

// Writes (x - mean) * factor + bias, plus the residual unless it is empty, with an optional ReLU.
inline ffi::Error apply(ffi::ThreadPool pool, Floats x, Floats mean, Floats factor, Floats bias,
                        Floats residual, FloatsOut result, bool relu) {
  return guarded([&] {
    Lines lines(x);
    auto means = lines.tiled(mean), factors = lines.tiled(factor), biases = lines.tiled(bias);
    std::vector<float> zeros(lines.width);
    const float least = relu ? 0 : -std::numeric_limits<float>::infinity();
    for_each(pool, lines.parts, [&](int64_t n) {
      lines.of_part(n, [&](int64_t at, int64_t length) {
        const float *in = x.typed_data() + at, *m = means.data(), *f = factors.data(),
                    *b = biases.data();
        const float* added = residual.element_count() ? residual.typed_data() + at : zeros.data();
        float *out = result->typed_data() + at, floor = least;
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) {
          float y = (in[i] - m[i]) * f[i] + b[i] + added[i];
          out[i] = y < floor ? floor : y;  // a NaN propagates
        }
      });
    });
  });
}

// Writes the cotangent before the ReLU that gave y. Also writes [2, channels]: that cotangent's
// sum, and the sum of its product with x - mean. Without a ReLU, y and the first result are empty.
inline ffi::Error gradient_sums(ffi::ThreadPool pool, Floats dy, Floats y, Floats x, Floats mean,
                                FloatsOut before_relu, FloatsOut result) {
  return guarded([&] {
    Lines lines(x);
    auto means = lines.tiled(mean);
    auto sums = lines.sums(pool, [&](int64_t at, int64_t length, float* sum, float* products) {
      const float *d = dy.typed_data() + at, *in = x.typed_data() + at, *m = means.data();
      if (y.element_count()) {
        const float* out = y.typed_data() + at;
        float* kept = before_relu->typed_data() + at;
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) {
          float cotangent = d[i];
          kept[i] = out[i] > 0 ? cotangent : 0;
        }
        d = kept;
      }
#pragma omp simd
      for (int64_t i = 0; i < length; ++i) {
        sum[i] += d[i];
        products[i] += d[i] * (in[i] - m[i]);
      }
    });
    std::copy(sums.begin(), sums.end(), result->typed_data());
  });
}

// Writes (dy - shift - (x - mean) * slope) * factor.
inline ffi::Error input_gradient(ffi::ThreadPool pool, Floats dy, Floats x, Floats mean,
                                 Floats shift, Floats slope, Floats factor, FloatsOut result) {
  return guarded([&] {
    Lines lines(x);
    auto means = lines.tiled(mean), shifts = lines.tiled(shift), slopes = lines.tiled(slope),
         factors = lines.tiled(factor);
    for_each(pool, lines.parts, [&](int64_t n) {
      lines.of_part(n, [&](int64_t at, int64_t length) {
        const float *d = dy.typed_data() + at, *in = x.typed_data() + at;
        const float *m = means.data(), *a = shifts.data(), *b = slopes.data(), *f = factors.data();
        float* out = result->typed_data() + at;
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) out[i] = (d[i] - a[i] - (in[i] - m[i]) * b[i]) * f[i];
      });
    });
  });
}

}  // namespace batch_norm
