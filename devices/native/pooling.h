// Max-pooling of NHWC images in float32. Of equal values the first gets the gradient, as in XLA.
#pragma once

#include "geometry.h"

namespace pooling {

// Calls visit(input's offset, output's offset, place in the window) for all of one image's windows.
template <typename Visit>
void for_each_tap(const Geometry& g, Visit visit) {
  for (int64_t pixel = 0; pixel < g.output[0] * g.output[1]; ++pixel) {
    int64_t top = pixel / g.output[1] * g.strides[0] - g.before[0];
    int64_t left = pixel % g.output[1] * g.strides[1] - g.before[1];
    int64_t bottom = std::min(top + g.window[0], g.input[0]);
    int64_t right = std::min(left + g.window[1], g.input[1]);
    float place = 0;
    for (int64_t row = std::max<int64_t>(top, 0); row < bottom; ++row)
      for (int64_t column = std::max<int64_t>(left, 0); column < right; ++column)
        visit((row * g.input[1] + column) * g.inputs, pixel * g.inputs, place++);
  }
}

// Writes each window's largest value, and that value's place in the window.
inline ffi::Error forward(ffi::ThreadPool pool, ffi::Span<const int64_t> geometry, Floats x,
                          FloatsOut y, FloatsOut places) {
  const Geometry& g = Geometry::of(geometry);
  for_each(pool, g.batch, [&](int64_t n) {
    for_each_tap(g, [&](int64_t from, int64_t to, float place) {
      const float* in = x.typed_data() + n * g.input_size() + from;
      float* out = y->typed_data() + n * g.output_size() + to;
      float* winner = places->typed_data() + n * g.output_size() + to;
      int64_t channels = g.inputs;
      if (place == 0) {
        std::copy_n(in, channels, out);
        std::fill_n(winner, channels, 0);
        return;
      }
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) {
        float value = in[c], best = out[c], earlier = winner[c];
        bool wins = (value > best) | (value != value);  // a NaN propagates
        out[c] = wins ? value : best;
        winner[c] = wins ? place : earlier;
      }
    });
  });
  return ffi::Error::Success();
}

inline ffi::Error gradient(ffi::ThreadPool pool, ffi::Span<const int64_t> geometry, Floats dy,
                           Floats places, FloatsOut dx) {
  const Geometry& g = Geometry::of(geometry);
  for_each(pool, g.batch, [&](int64_t n) {
    float* image = dx->typed_data() + n * g.input_size();
    std::fill_n(image, g.input_size(), 0);
    for_each_tap(g, [&](int64_t from, int64_t to, float place) {
      const float* given = dy.typed_data() + n * g.output_size() + to;
      const float* winner = places.typed_data() + n * g.output_size() + to;
      float* out = image + from;
      int64_t channels = g.inputs;
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) {
        float cotangent = given[c];
        out[c] += winner[c] == place ? cotangent : 0;
      }
    });
  });
  return ffi::Error::Success();
}

}  // namespace pooling
