// A convolution with few input channels and the 2×2 max-pooling after it, on small NHWC images.
// Few channels cannot fill a vector, so each lane holds another image. A task is one such group.
#pragma once

#include <numeric>
#include <vector>

#include "geometry.h"

namespace conv_pool {

constexpr int kWindow = 4, kBlock = 3;  // the pooled places, and the channels computed at once
using Sums = Vector[kWindow][kBlock];
using Places = ffi::Buffer<ffi::U8>;  // of each maximum in its window: [groups, ..., lanes]

// Sets sums[i][j] to the sum over k of a(i, k) * b(j, k), which are vectors or numbers.
template <typename A, typename B>
__attribute__((always_inline)) inline void multiply(Sums& sums, int64_t depth, A a, B b) {
  Vector own[kWindow][kBlock] = {};
  for (int64_t k = 0; k < depth; ++k)
#pragma GCC unroll 4
    for (int i = 0; i < kWindow; ++i)
#pragma GCC unroll 3
      for (int j = 0; j < kBlock; ++j) own[i][j] += a(i, k) * b(j, k);
#pragma GCC unroll 4
  for (int i = 0; i < kWindow; ++i)
#pragma GCC unroll 3
    for (int j = 0; j < kBlock; ++j) sums[i][j] = own[i][j];
}

// Where things lie in a group's padded input, in vectors. The geometry's output is the pooled one.
struct Layout {
  const Geometry& g;
  int64_t line, size, taps, outputs, pixels, groups;
  int64_t corners[kWindow];      // from a pooling window's first place to each of them
  std::vector<int64_t> offsets;  // from a place to what each tap reads, and then zeros

  explicit Layout(const Geometry& g)
      : g(g),
        line((g.before[1] + g.input[1] + g.after[1]) * g.inputs),
        size((g.before[0] + g.input[0] + g.after[0]) * line),
        taps(g.window[0] * g.window[1] * g.inputs),
        outputs(rounded_up(g.outputs, kBlock)),
        pixels(g.output[0] * g.output[1]),
        groups(rounded_up(g.batch, kLanes) / kLanes),
        corners{0, g.inputs, line, line + g.inputs},
        offsets(taps + kWindow) {
    for (int64_t k = 0, run = taps / g.window[0]; k < taps; ++k)
      offsets[k] = k / run * line + k % run;
  }
  int64_t start(int64_t pixel) const {
    return 2 * (pixel / g.output[1] * line + pixel % g.output[1] * g.inputs);
  }
  int64_t lanes(int64_t group) const { return std::min<int64_t>(kLanes, g.batch - group * kLanes); }

  // Returns the kernel as [taps, outputs], with zeros for the rows and columns that fill a block.
  std::vector<float> padded(const float* kernel) const {
    std::vector<float> weights(offsets.size() * outputs);
    for (int64_t k = 0; k < taps; ++k)
      std::copy_n(kernel + k * g.outputs, g.outputs, &weights[k * outputs]);
    return weights;
  }

  // Calls visit(index in the batch of images, index in the group's floats) for each input value.
  template <typename Visit>
  void for_inputs(int64_t group, Visit visit) const {
    for (int64_t row = 0, run = g.input[1] * g.inputs; row < g.input[0]; ++row)
      for (int64_t lane = 0; lane < lanes(group); ++lane) {
        int64_t from = (group * kLanes + lane) * g.input_size() + row * run;
        int64_t to = ((row + g.before[0]) * line + g.before[1] * g.inputs) * kLanes + lane;
        for (int64_t i = 0; i < run; ++i) visit(from + i, to + i * kLanes);
      }
  }

  // Writes one pixel's cotangent before the pooling: [window, outputs].
  void unpool(int64_t group, int64_t pixel, const float* dy, const uint8_t* places,
              float* to) const {
    dy += group * kLanes * g.output_size() + pixel * g.outputs;
    places += (group * pixels + pixel) * g.outputs * kLanes;
    for (int64_t lane = 0, count = lanes(group); lane < count; ++lane, dy += g.output_size())
      for (int64_t o = 0; o < g.outputs; ++o)
        to[(places[o * kLanes + lane] * outputs + o) * kLanes + lane] = dy[o];
  }
};

inline ffi::Error forward(ffi::ThreadPool pool, ffi::Span<const int64_t> geometry, Floats x,
                          Floats kernel, FloatsOut y, ffi::Result<Places> places) {
  return guarded([&] {
    const Layout l(Geometry::of(geometry));
    const auto weights = l.padded(kernel.typed_data());
    for_each(pool, l.groups, [&](int64_t group) {
      const int64_t channels = l.g.outputs, size = l.g.output_size();
      Zeros images(l.size * kLanes), pooled(size * kLanes);
      const float* given = x.typed_data();
      l.for_inputs(group, [&](int64_t from, int64_t to) { images.data[to] = given[from]; });
      for (int64_t pixel = 0; pixel < l.pixels; ++pixel)
        for (int64_t first = 0; first < channels; first += kBlock) {
          const Vector* in = images.vectors() + l.start(pixel);
          Sums sums;
          multiply(
              sums, l.taps, [&](int i, int64_t k) { return in[l.corners[i] + l.offsets[k]]; },
              [&](int j, int64_t k) { return weights[k * l.outputs + first + j]; });
          for (int j = 0; j < std::min<int64_t>(kBlock, channels - first); ++j) {
            Vector best = sums[0][j];
            decltype(best > best) place = {};
            for (int i = 1; i < kWindow; ++i) {
              auto wins = (sums[i][j] > best) | (sums[i][j] != sums[i][j]);  // a NaN propagates
              best = wins ? sums[i][j] : best, place = wins ? i : place;
            }
            using Bytes = uint8_t __attribute__((vector_size(kLanes)));
            Bytes narrow = __builtin_convertvector(place, Bytes);
            int64_t at = pixel * channels + first + j;
            std::memcpy(places->typed_data() + (group * size + at) * kLanes, &narrow, kLanes);
            pooled.vectors()[at] = best;
          }
        }
      float* out = y->typed_data() + group * kLanes * size;
      for (int64_t first = 0; first < size; first += 64)
        for (int64_t lane = 0; lane < l.lanes(group); ++lane)
          for (int64_t i = first; i < std::min(first + 64, size); ++i)
            out[lane * size + i] = pooled.data[i * kLanes + lane];
    });
  });
}

inline ffi::Error input_gradient(ffi::ThreadPool pool, ffi::Span<const int64_t> geometry, Floats dy,
                                 Places places, Floats kernel, FloatsOut dx) {
  return guarded([&] {
    const Layout l(Geometry::of(geometry));
    const auto weights = l.padded(kernel.typed_data());
    for_each(pool, l.groups, [&](int64_t group) {
      Zeros images(l.size * kLanes), window(kWindow * l.outputs * kLanes);
      for (int64_t pixel = 0; pixel < l.pixels; ++pixel) {
        std::fill_n(window.data, kWindow * l.outputs * kLanes, 0);
        l.unpool(group, pixel, dy.typed_data(), places.typed_data(), window.data);
        Vector *out = images.vectors() + l.start(pixel), *d = window.vectors();
        for (int64_t first = 0; first < l.taps; first += kBlock) {
          Sums sums;
          multiply(
              sums, l.g.outputs, [&](int i, int64_t o) { return d[i * l.outputs + o]; },
              [&](int j, int64_t o) { return weights[(first + j) * l.outputs + o]; });
#pragma GCC unroll 4
          for (int i = 0; i < kWindow; ++i)
#pragma GCC unroll 3
            for (int j = 0; j < kBlock; ++j) out[l.corners[i] + l.offsets[first + j]] += sums[i][j];
        }
      }
      float* result = dx->typed_data();
      l.for_inputs(group, [&](int64_t to, int64_t from) { result[to] = images.data[from]; });
    });
  });
}

// Writes each group's own sums: [groups, taps, outputs].
inline ffi::Error kernel_gradient(ffi::ThreadPool pool, ffi::Span<const int64_t> geometry,
                                  Floats dy, Places places, Floats x, FloatsOut result) {
  return guarded([&] {
    const Layout l(Geometry::of(geometry));
    const int64_t at_once = std::max<int64_t>(4, 96 / l.outputs);  // pixels, for the L1 cache
    for_each(pool, l.groups, [&](int64_t group) {
      const int64_t each = kWindow * l.outputs * kLanes;
      Zeros images(l.size * kLanes), windows(at_once * each);
      Zeros totals(l.offsets.size() * l.outputs * kLanes);
      const float* given = x.typed_data();
      l.for_inputs(group, [&](int64_t from, int64_t to) { images.data[to] = given[from]; });
      std::vector<int64_t> starts(kWindow * at_once);
      for (int64_t pixel = 0; pixel < l.pixels; pixel += at_once) {
        int64_t count = std::min(at_once, l.pixels - pixel);
        std::fill_n(windows.data, count * each, 0);
        for (int64_t n = 0; n < count; ++n) {
          l.unpool(group, pixel + n, dy.typed_data(), places.typed_data(), windows.data + n * each);
          for (int i = 0; i < kWindow; ++i)
            starts[kWindow * n + i] = l.start(pixel + n) + l.corners[i];
        }
        for (int64_t tap = 0; tap < l.taps; tap += kWindow)
          for (int64_t first = 0; first < l.outputs; first += kBlock) {
            const Vector *in = images.vectors(), *d = windows.vectors() + first;
            Sums sums;
            multiply(
                sums, kWindow * count,
                [&](int i, int64_t n) { return in[starts[n] + l.offsets[tap + i]]; },
                [&](int j, int64_t n) { return d[n * l.outputs + j]; });
#pragma GCC unroll 4
            for (int i = 0; i < kWindow; ++i)
#pragma GCC unroll 3
              for (int j = 0; j < kBlock; ++j)
                totals.vectors()[(tap + i) * l.outputs + first + j] += sums[i][j];
          }
      }
      float* out = result->typed_data() + group * l.taps * l.g.outputs;
      for (int64_t tap = 0; tap < l.taps; ++tap)
        for (int64_t o = 0; o < l.g.outputs; ++o) {
          const float* lanes = totals.data + (tap * l.outputs + o) * kLanes;
          *out++ = std::accumulate(lanes, lanes + kLanes, 0.f);
        }
    });
  });
}

}  // namespace conv_pool
