// Decides whether oneDNN should compute a convolution, since its code differs by shape and by CPU.
#pragma once

#include <cmath>
#include <set>

#include "convolution.h"

namespace convolution {

// An array in one of a plan's layouts.
struct Sample {
  bool is_narrow;
  std::vector<float> floats;
  std::vector<Half> halves;

  template <typename Draw>
  Sample(const memory::desc& layout, Draw draw)
      : is_narrow(layout.get_data_type() == memory::data_type::bf16),
        floats(layout.get_size() / (is_narrow ? 2 : 4)),
        halves(is_narrow * floats.size()) {
    std::generate(floats.begin(), floats.end(), draw);
    for (size_t i = 0; i < halves.size(); ++i) store(halves[i], floats[i]);
  }
  void* data() { return is_narrow ? static_cast<void*>(halves.data()) : floats.data(); }
  double operator[](size_t i) const { return is_narrow ? wide(halves[i]) : floats[i]; }
};

// Runs the passes on whole numbers, and checks that <y, dy> = <x, dx> = <kernel, dkernel>.
inline bool passes_agree(const Geometry& g) {
  std::vector<Plan> plans;
  for (Pass pass : {kForward, kInputGradient, kKernelGradient})
    if (pass != kKernelGradient || !depthwise::suits(g))
      plans.emplace_back(pass, g, kernel_layout(pass, g, false));
  uint32_t state = 1;
  auto draw = [&] {  // so small that bfloat16 holds their sums
    constexpr float kValues[] = {-1, 0, 0, 1};
    return kValues[(state = state * 1664525 + 1013904223) >> 30];
  };
  // Random arrays like each pass's result, in the order of `Pass`. A pass reads the other two.
  Sample given[] = {{plans[0].y, draw}, {plans[0].x, draw}, {plans[0].plain_kernel, draw}};
  std::set<double> products;
  for (const Plan& plan : plans) {
    if (!plan.is_fast) return false;
    Pass pass = plan.pass;
    const memory::desc layouts[] = {plan.y, plan.x, plan.plain_kernel};
    Sample result(layouts[pass], [] { return NAN; });
    auto array = [&](Pass of) { return (of == pass ? result : given[of]).data(); };
    Scratch weights(plan.kernel.get_size());
    if (pass != kKernelGradient) plan.reorder_kernel(array(kKernelGradient), weights.data);
    plan.run(array(kInputGradient), array(kForward), weights.data);
    if (pass == kKernelGradient) plan.reorder_kernel(array(kKernelGradient), weights.data);
    double product = 0;
    for (size_t i = 0; i < result.floats.size(); ++i) product += result[i] * given[pass][i];
    if (std::isnan(product)) return false;
    products.insert(product);
  }
  return products.size() == 1;
}

inline bool is_usable(const Geometry& g) {
  if (g.bytes == 2 && !has_bfloat16()) return false;
  // Here the kernel's gradient writes past its workspace: uxlfoundation/oneDNN#6035.
  bool skips_pixels = g.window[0] * g.window[1] == 1 && g.strides[0] * g.strides[1] > 1;
  if (skips_pixels && g.inputs / g.groups % 16) return false;
  // So does the forward pass of a very long window: uxlfoundation/oneDNN#5942.
  for (int axis : {0, 1})
    if ((g.window[axis] - 1) * g.dilation[axis] >= 32) return false;
  try {
    OneThread alone;
    return passes_agree(g);
  } catch (const std::exception&) {  // oneDNN's own, or a lack of memory
    return false;
  }
}

}  // namespace convolution
