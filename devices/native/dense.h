// Matrix products with bfloat16, which XLA would widen as a whole.
#pragma once

#include <array>
#include <map>
#include <stdexcept>
#include <vector>

#include "onednn.h"

namespace dense {

constexpr int64_t kDepth = 384, kWidth = 192;  // of a block, which then stays in the L2 cache

inline void widen(const Half* from, float* to, int64_t count) {
#pragma omp simd
  for (int64_t n = 0; n < count; ++n) to[n] = wide(from[n]);
}

// Multiplies float32 rows with a kernel, a widened block at a time. `axis` is its axis of inputs.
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

// The product of one part, by its rows, depth and columns, and the two strides of each matrix.
struct Plan {
  memory::desc a, b, result, scratchpad;
  dnnl::matmul primitive;

  explicit Plan(const std::array<int64_t, 8>& n)
      : a({n[0], n[1]}, memory::data_type::bf16, {n[3], n[4]}),
        b({n[1], n[2]}, memory::data_type::bf16, {n[5], n[6]}),
        result({n[0], n[2]}, memory::data_type::bf16, {n[7], 1}) {
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
    dnnl::matmul::primitive_desc chosen(engine(), a, b, result, attributes);
    scratchpad = chosen.scratchpad_desc(), primitive = dnnl::matmul(chosen);
  }
};

// Multiplies two matrices in bfloat16 along these axes. The sums are in float32, and rounded once.
inline ffi::Error half_product(ffi::ThreadPool pool, Numbers a, Numbers b, NumbersOut result,
                               int64_t a_axis, int64_t b_axis) {
  int64_t rows = result->dimensions()[0], columns = result->dimensions()[1];
  int64_t depth = a.dimensions()[a_axis], parts = std::min(thread_count(pool), rows);
  int64_t a_down = a_axis ? depth : 1, a_across = a_axis ? 1 : rows;
  int64_t b_down = b_axis ? 1 : columns, b_across = b_axis ? depth : 1;
  return guarded([&] {
    for_each(pool, parts, [&](int64_t n) {
      OneThread alone;
      thread_local auto* plans = new std::map<std::array<int64_t, 8>, Plan>;
      Part own(rows, parts, n);
      std::array sizes{own.length, depth, columns, a_down, a_across, b_down, b_across, columns};
      const Plan& plan = plans->try_emplace(sizes, sizes).first->second;
      Scratch workspace(plan.scratchpad.get_size());
      Half* to = static_cast<Half*>(result->untyped_data());
      execute(plan.primitive, {{DNNL_ARG_SRC, plan.a, values_of(a, to) + own.start * a_down},
                               {DNNL_ARG_WEIGHTS, plan.b, b.untyped_data()},
                               {DNNL_ARG_DST, plan.result, to + own.start * columns},
                               {DNNL_ARG_SCRATCHPAD, plan.scratchpad, workspace.data}});
    });
  });
}

}  // namespace dense
