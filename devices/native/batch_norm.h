// Batch norm on [..., channels], with the residual and the ReLU or ReLU6 that may follow it.
// Sums are taken over ranges that depend only on the shape, so any thread count gives one result.
#pragma once

#include <cmath>
#include <vector>

#include "threads.h"

namespace batch_norm {

// Views the values as lines of whole pixels, so that the inner loop is long even for few channels.
struct Lines {
  int64_t channels, size, width, parts;

  explicit Lines(const Numbers& x)
      : channels(x.dimensions().back()),
        size(x.element_count()),
        width(channels * std::max<int64_t>(1, 256 / channels)),
        parts(std::clamp<int64_t>(size >> 15, 1, 64)) {}

  // Repeats each of the rows [rows, channels] to the width of a line.
  std::vector<float> tiled(const Floats& rows) const {
    std::vector<float> lines(rows.dimensions()[0] * width);
    for (size_t i = 0; i < lines.size(); i += channels)
      std::copy_n(rows.typed_data() + i / width * channels, channels, &lines[i]);
    return lines;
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
inline ffi::Error moments(ffi::ThreadPool pool, Numbers x, FloatsOut result) {
  return guarded([&] {
    Lines lines(x);
    with_values(x, [&](auto* values) {
      auto sums = lines.sums(pool, [=](int64_t at, int64_t length, float* sum, float* squares) {
#pragma omp simd
        for (int64_t i = 0; i < length; ++i) {
          float value = wide(values[at + i]);
          sum[i] += value;
          squares[i] += value * value;
        }
      });
      for (size_t i = 0; i < sums.size(); ++i)
        result->typed_data()[i] = sums[i] / (lines.size / lines.channels);
    });
  });
}

// What follows the norm clamps it to [floor, ceiling], either of which may be infinite.
// `vectors` has a row for each of the mean, the factor and the bias, and any others.
struct Norm {
  const float *mean, *factor, *bias;
  float floor, ceiling;

  Norm(const std::vector<float>& vectors, int64_t width, float floor, float ceiling)
      : mean(&vectors[0]),
        factor(mean + width),
        bias(factor + width),
        floor(floor),
        ceiling(ceiling) {}
  // The gradients compute this again in place of reading it, so it must round in one way.
  float of(float x, int64_t i) const { return std::fma(x - mean[i], factor[i], bias[i]); }
  float before_clamp(float dy, float y) const { return (y <= floor) | (y >= ceiling) ? 0 : dy; }
};

// Writes (x - mean) * factor + bias, plus the residual unless it is empty, and clamped.
inline ffi::Error apply(ffi::ThreadPool pool, Numbers x, Floats vectors, Numbers residual,
                        NumbersOut result, float floor, float ceiling) {
  return guarded([&] {
    Lines lines(x);
    auto tiled = lines.tiled(vectors);
    with_values(x, [&](auto* values) {
      std::vector<std::decay_t<decltype(*values)>> zeros(lines.width);
      for_each(pool, lines.parts, [&](int64_t n) {
        lines.of_part(n, [&](int64_t at, int64_t length) {
          const Norm norm(tiled, lines.width, floor, ceiling);
          auto *in = values + at, *out = values_of(*result, values) + at;
          auto* added = residual.element_count() ? values_of(residual, values) + at : zeros.data();
#pragma omp simd
          for (int64_t i = 0; i < length; ++i) {
            float y = norm.of(wide(in[i]), i) + wide(added[i]);
            y = y < norm.floor ? norm.floor : y;  // a NaN propagates
            store(out[i], y > norm.ceiling ? norm.ceiling : y);
          }
        });
      });
    });
  });
}

// Writes [2, channels]: the sum of the cotangent before the clamp, and that of its product with
// x - mean. With a residual, it is given the result y, and also writes that cotangent.
inline ffi::Error gradient_sums(ffi::ThreadPool pool, Numbers dy, Numbers y, Numbers x,
                                Floats vectors, NumbersOut of_residual, FloatsOut result,
                                float floor, float ceiling) {
  return guarded([&] {
    Lines lines(x);
    auto tiled = lines.tiled(vectors);
    with_values(x, [&](auto* values) {
      auto sums = lines.sums(pool, [&](int64_t at, int64_t length, float* sum, float* products) {
        const Norm norm(tiled, lines.width, floor, ceiling);
        auto *d = values_of(dy, values) + at, *in = values + at;
        auto add = [&](int64_t i, float cotangent) {
          sum[i] += cotangent;
          products[i] += cotangent * (wide(in[i]) - norm.mean[i]);
        };
        if (y.element_count()) {
          auto *out = values_of(y, values) + at, *kept = values_of(*of_residual, values) + at;
#pragma omp simd
          for (int64_t i = 0; i < length; ++i) {
            float cotangent = norm.before_clamp(wide(d[i]), wide(out[i]));
            store(kept[i], cotangent);
            add(i, cotangent);
          }
        } else {
#pragma omp simd
          for (int64_t i = 0; i < length; ++i)
            add(i, norm.before_clamp(wide(d[i]), norm.of(wide(in[i]), i)));
        }
      });
      std::copy(sums.begin(), sums.end(), result->typed_data());
    });
  });
}

// Writes (dy - shift - (x - mean) * slope) * factor, with dy as it is before the clamp.
inline ffi::Error input_gradient(ffi::ThreadPool pool, Numbers dy, Numbers x, Floats vectors,
                                 NumbersOut result, float floor, float ceiling) {
  return guarded([&] {
    Lines lines(x);
    auto tiled = lines.tiled(vectors);
    with_values(x, [&](auto* values) {
      for_each(pool, lines.parts, [&](int64_t n) {
        lines.of_part(n, [&](int64_t at, int64_t length) {
          const Norm norm(tiled, lines.width, floor, ceiling);
          const float *shift = norm.bias + lines.width, *slope = shift + lines.width;
          auto *d = values_of(dy, values) + at, *in = values + at;
          auto* out = values_of(*result, values) + at;
#pragma omp simd
          for (int64_t i = 0; i < length; ++i) {
            float value = wide(in[i]), cotangent = norm.before_clamp(wide(d[i]), norm.of(value, i));
            store(out[i],
                  (cotangent - shift[i] - (value - norm.mean[i]) * slope[i]) * norm.factor[i]);
          }
        });
      });
    });
  });
}

}  // namespace batch_norm
