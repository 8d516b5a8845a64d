// The gradient of a depthwise kernel. oneDNN's is slow, and very slow for windows above 3×3.
#pragma once

#include <vector>

#include "geometry.h"

namespace depthwise {

inline bool suits(const Geometry& g) { return g.groups == g.inputs && g.groups == g.outputs; }

// Adds one image's terms to `sums` [window, channels].
template <typename T>
void add_image(const Geometry& g, const T* x, const T* dy, float* sums) {
  const int64_t channels = g.inputs;
  for (int64_t pixel = 0; pixel < g.output[0] * g.output[1]; ++pixel) {
    int64_t top = pixel / g.output[1] * g.strides[0] - g.before[0];
    int64_t left = pixel % g.output[1] * g.strides[1] - g.before[1];
    for (int64_t i = 0, row = top; i < g.window[0]; ++i, row += g.dilation[0]) {
      if (row < 0 || row >= g.input[0]) continue;
      for (int64_t j = 0, column = left; j < g.window[1]; ++j, column += g.dilation[1]) {
        if (column < 0 || column >= g.input[1]) continue;
        const T *in = x + (row * g.input[1] + column) * channels, *d = dy + pixel * channels;
        float* sum = sums + (i * g.window[1] + j) * channels;
#pragma omp simd
        for (int64_t c = 0; c < channels; ++c) sum[c] += wide(in[c]) * wide(d[c]);
      }
    }
  }
}

inline void kernel_gradient(ffi::ThreadPool& pool, const Geometry& g, const Numbers& x,
                            const Numbers& dy, float* result) {
  int64_t size = g.window[0] * g.window[1] * g.inputs, parts = std::min<int64_t>(g.batch, 16);
  std::vector<float> by_part(parts * size);
  with_values(x, [&](auto* in) {
    for_each(pool, parts, [&](int64_t n) {
      Part own(g.batch, parts, n);
      std::vector<float> sums(size);  // apart from the other threads' cache lines
      for (int64_t image = own.start; image < own.start + own.length; ++image)
        add_image(g, in + image * g.input_size(), values_of(dy, in) + image * g.output_size(),
                  sums.data());
      std::copy(sums.begin(), sums.end(), &by_part[n * size]);
    });
  });
  std::fill_n(result, size, 0);
  for (int64_t n = 0; n < parts; ++n)
    for (int64_t i = 0; i < size; ++i) result[i] += by_part[n * size + i];
}

}  // namespace depthwise
