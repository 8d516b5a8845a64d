// The product of float32 rows with a bfloat16 matrix, which is widened a small block at a time.
#pragma once

#include <cstring>
#include <stdexcept>
#include <vector>

#include "dnnl.h"
#include "threads.h"

namespace dense {

constexpr int64_t kDepth = 384, kWidth = 192;  // of a block, which then stays in the L2 cache

inline void widen(const uint16_t* from, float* to, int64_t count) {
#pragma omp simd
  for (int64_t n = 0; n < count; ++n) {
    uint32_t bits = uint32_t{from[n]} << 16;
    std::memcpy(to + n, &bits, sizeof bits);
  }
}

// `axis` is the kernel's axis of inputs.
inline ffi::Error product(ffi::ThreadPool pool, Floats x, ffi::Buffer<ffi::BF16> kernel,
                          FloatsOut y, int64_t axis) {
  int64_t rows = x.dimensions()[0], inputs = x.dimensions()[1], outputs = y->dimensions()[1];
  int64_t stride = kernel.dimensions()[1];
  // The blocks do not depend on the number of threads, and so neither does the rounding.
  int64_t strips = 2 * ((outputs + 2 * kWidth - 1) / (2 * kWidth));
  int64_t layers = (inputs + kDepth - 1) / kDepth;
  return guarded([&] {
    for_each(pool, strips, [&](int64_t strip) {
      OneThread alone;
      thread_local std::vector<float> block(kDepth * kWidth);
      Part columns(outputs, strips, strip);
      for (int64_t layer = 0; layer < layers && columns.length; ++layer) {
        Part depth(inputs, layers, layer);
        Part outer = axis ? columns : depth, inner = axis ? depth : columns;
        for (int64_t n = 0; n < outer.length; ++n)
          widen(kernel.typed_data() + (outer.start + n) * stride + inner.start,
                block.data() + n * inner.length, inner.length);
        if (dnnl_sgemm('N', axis ? 'T' : 'N', rows, columns.length, depth.length, 1,
                       x.typed_data() + depth.start, inputs, block.data(), inner.length, layer > 0,
                       y->typed_data() + columns.start, outputs))
          throw std::runtime_error("oneDNN could not multiply two matrices");
      }
    });
  });
}

}  // namespace dense
