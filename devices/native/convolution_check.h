// Decides whether oneDNN should compute a convolution, since its code differs by shape and by CPU.
#pragma once

#include <cmath>
#include <numeric>

#include "convolution.h"

namespace convolution {

// Runs the three passes on whole numbers, and checks that <y, dy> = <x, dx> = <kernel, dkernel>.
inline bool passes_agree(const Geometry& g) {
  Plan plans[] = {{kForward, g, kernel_layout(g, false)},
                  {kInputGradient, g, kernel_layout(g, false)},
                  {kKernelGradient, g, kernel_layout(g, false)}};
  uint32_t state = 1;
  auto drawn = [&](const memory::desc& layout) {
    std::vector<float> values(layout.get_size() / sizeof(float));
    for (float& value : values) value = int((state = state * 1664525 + 1013904223) >> 30) - 1;
    return values;
  };
  // Random arrays like each pass's result, in the order of `Pass`. A pass reads the other two.
  std::vector<float> given[] = {drawn(plans[0].y), drawn(plans[0].x), drawn(plans[0].plain_kernel)};
  double products[3];
  for (Pass pass : {kForward, kInputGradient, kKernelGradient}) {
    const Plan& plan = plans[pass];
    if (!plan.is_fast) return false;
    std::vector<float> result(given[pass].size(), NAN);
    auto array = [&](Pass of) { return (of == pass ? result : given[of]).data(); };
    Scratch weights(plan.kernel.get_size());
    if (pass != kKernelGradient) plan.reorder_kernel(array(kKernelGradient), weights.data);
    plan.run(array(kInputGradient), array(kForward), weights.data);
    if (pass == kKernelGradient) plan.reorder_kernel(array(kKernelGradient), weights.data);
    products[pass] = std::inner_product(result.begin(), result.end(), given[pass].begin(), 0.0);
  }
  return products[0] == products[1] && products[1] == products[2];
}

inline bool is_usable(const Geometry& g) {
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
