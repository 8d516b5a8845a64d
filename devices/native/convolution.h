// oneDNN's convolution and its two gradients, for NHWC images and HWIO kernels. The kernel's
// gradient is always in float32. Each thread runs a primitive of its own on a slice of the batch.
#pragma once

#include <cstring>
#include <map>
#include <mutex>

#include "depthwise.h"
#include "geometry.h"
#include "onednn.h"

namespace convolution {

using Tag = memory::format_tag;

enum Pass { kForward, kInputGradient, kKernelGradient };

inline memory::desc layout_of(memory::dims dims, int64_t bytes, Tag tag) {
  return {dims, bytes == 2 ? memory::data_type::bf16 : memory::data_type::f32, tag};
}

// Returns JAX's layout of a kernel if `is_plain`, and otherwise lets the primitive choose one.
inline memory::desc kernel_layout(Pass pass, const Geometry& g, bool is_plain) {
  memory::dims dims{g.outputs / g.groups, g.inputs / g.groups, g.window[0], g.window[1]};
  if (g.groups > 1) dims.insert(dims.begin(), g.groups);
  Tag tag = !is_plain ? Tag::any : g.groups > 1 ? Tag::hwigo : Tag::hwio;
  return layout_of(dims, pass == kKernelGradient ? 4 : g.bytes, tag);
}

// A primitive for one slice of a batch, and the reorder between HWIO and its preferred layout.
struct Plan {
  Pass pass;
  memory::desc x, y, kernel, plain_kernel, scratchpad;
  dnnl::primitive primitive, reorder;
  bool is_fast;

  Plan(Pass pass, const Geometry& g, const memory::desc& wanted_kernel)
      : pass(pass), plain_kernel(kernel_layout(pass, g, true)) {
    x = layout_of({g.batch, g.inputs, g.input[0], g.input[1]}, g.bytes, Tag::nhwc);
    y = layout_of({g.batch, g.outputs, g.output[0], g.output[1]}, g.bytes, Tag::nhwc);
    memory::dims strides{g.strides[0], g.strides[1]}, gaps{g.dilation[0] - 1, g.dilation[1] - 1},
        before{g.before[0], g.before[1]}, after{g.after[0], g.after[1]};
    dnnl::primitive_attr attributes;
    attributes.set_scratchpad_mode(
        dnnl::scratchpad_mode::user);  // so threads can share a primitive
    attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
    auto direct = dnnl::algorithm::convolution_direct;
    dnnl::convolution_forward::primitive_desc forward(
        engine(), dnnl::prop_kind::forward_training, direct, x,
        pass == kForward ? wanted_kernel : kernel_layout(kForward, g, false), y, strides, gaps,
        before, after, attributes);
    dnnl::primitive_desc chosen = forward;
    if (pass == kInputGradient)
      chosen = dnnl::convolution_backward_data::primitive_desc(
          engine(), direct, x, wanted_kernel, y, strides, gaps, before, after, forward, attributes);
    if (pass == kKernelGradient)
      chosen = dnnl::convolution_backward_weights::primitive_desc(
          engine(), direct, x, wanted_kernel, y, strides, gaps, before, after, forward, attributes);
    kernel = pass == kKernelGradient ? chosen.diff_weights_desc(0) : chosen.weights_desc(0);
    scratchpad = chosen.scratchpad_desc();
    primitive = dnnl::primitive(chosen);
    is_fast = !std::strstr(chosen.impl_info_str(), "ref");
    auto from = pass == kKernelGradient ? kernel : plain_kernel;
    auto to = pass == kKernelGradient ? plain_kernel : kernel;
    reorder = dnnl::reorder(dnnl::reorder::primitive_desc(engine(), from, engine(), to));
  }

  // Fills `own` from `plain`, or for the kernel's gradient the other way round.
  void reorder_kernel(void* plain, void* own) const {
    bool back = pass == kKernelGradient;
    execute(reorder, {{back ? DNNL_ARG_TO : DNNL_ARG_FROM, plain_kernel, plain},
                      {back ? DNNL_ARG_FROM : DNNL_ARG_TO, kernel, own}});
  }

  // Each array stands for itself or for its gradient. The pass says which one is written.
  void run(void* input, void* output, void* weights) const {
    Scratch workspace(scratchpad.get_size());
    execute(primitive,
            {{pass == kInputGradient ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, x, input},
             {pass == kForward ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, y, output},
             {pass == kKernelGradient ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, kernel, weights},
             {DNNL_ARG_SCRATCHPAD, scratchpad, workspace.data}});
  }
};

// A batch cut into slices, with plans for the longer and the shorter ones that share one layout.
struct Sliced {
  int64_t batch, count;
  Plan longer, shorter;

  Sliced(Pass pass, const Geometry& g, int64_t count)
      : batch(g.batch),
        count(count),
        longer(pass, slice(g, 0), kernel_layout(pass, g, false)),
        shorter(pass, slice(g, count - 1), longer.kernel) {}
  Geometry slice(Geometry g, int64_t n) const { return g.batch = Part(batch, count, n).length, g; }
  const Plan& plan(int64_t n) const { return n < batch % count ? longer : shorter; }
};

inline const Sliced& sliced(Pass pass, const Geometry& g, int64_t count) {
  static std::mutex lock;
  static auto* cache = new std::map<std::vector<int64_t>, Sliced>;
  std::vector<int64_t> key(&g.batch, &g.batch + sizeof g / sizeof g.batch);
  key.insert(key.end(), {pass, count = std::min(count, g.batch)});
  std::lock_guard<std::mutex> locked(lock);
  OneThread alone;
  return cache->try_emplace(key, pass, g, count).first->second;
}

// Runs each slice's plan. `weights(n)` gives the nth slice's kernel, or the place for its gradient.
template <typename Weights>
void run(ffi::ThreadPool& pool, const Geometry& g, const Sliced& slices, const Numbers& x,
         const Numbers& y, Weights weights) {
  for_each(pool, slices.count, [&](int64_t n) {
    int64_t start = Part(g.batch, slices.count, n).start * g.bytes;
    slices.plan(n).run(static_cast<char*>(x.untyped_data()) + start * g.input_size(),
                       static_cast<char*>(y.untyped_data()) + start * g.output_size(), weights(n));
  });
}

// Computes the forward pass, or the input's gradient, which has the same operands in other roles.
template <Pass pass>
ffi::Error with_kernel(ffi::ThreadPool pool, ffi::Span<const int64_t> geometry, Numbers given,
                       Numbers kernel, NumbersOut result) {
  return guarded([&] {
    auto& g = Geometry::of(geometry);
    // With several slices each, a slow thread delays no other. But each slice reads all the kernel.
    int64_t each = std::clamp<int64_t>(given.element_count() / kernel.element_count(), 1, 4);
    auto& slices = sliced(pass, g, each * thread_count(pool));
    Scratch weights(slices.longer.kernel.get_size());
    slices.longer.reorder_kernel(kernel.untyped_data(), weights.data);
    Numbers x = given, y = *result;
    if (pass == kInputGradient) std::swap(x, y);
    run(pool, g, slices, x, y, [&](int64_t) { return weights.data; });
  });
}

// The slices' gradients are added in their order, so the bits do not depend on the timing.
inline ffi::Error kernel_gradient(ffi::ThreadPool pool, ffi::Span<const int64_t> geometry,
                                  Numbers x, Numbers dy, FloatsOut result) {
  return guarded([&] {
    auto& g = Geometry::of(geometry);
    if (depthwise::suits(g))
      return depthwise::kernel_gradient(pool, g, x, dy, result->typed_data());
    auto& slices = sliced(kKernelGradient, g, thread_count(pool));
    auto& first = slices.longer;
    int64_t size = (first.kernel.get_size() + 63) / 64 * 16;
    Scratch sums(slices.count * size * sizeof(float));
    run(pool, g, slices, x, dy, [&](int64_t n) { return sums.data + n * size; });
    int64_t used = first.kernel.get_size() / sizeof(float), parts = 1 + (used >> 16);
    for_each(pool, parts, [&](int64_t n) {
      Part own(used, parts, n);
      float* total = sums.data + own.start;
      for (int64_t slice = 1; slice < slices.count; ++slice)
        for (int64_t i = 0; i < own.length; ++i) total[i] += total[slice * size + i];
    });
    first.reorder_kernel(result->typed_data(), sums.data);
  });
}

}  // namespace convolution
