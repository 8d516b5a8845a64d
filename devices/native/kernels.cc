// What the library exports. It is one translation unit, as the headers take most of the time.
#include "batch_norm.h"
#include "convolution.h"

static auto on_threads() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

static auto of_convolution() {
  return on_threads().Arg<Floats>().Arg<Floats>().Ret<Floats>().Attr<ffi::Span<const int64_t>>("geometry");
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(convolution_forward, convolution::with_kernel<convolution::kForward>,
                              of_convolution());
XLA_FFI_DEFINE_HANDLER_SYMBOL(convolution_input_gradient,
                              convolution::with_kernel<convolution::kInputGradient>, of_convolution());
XLA_FFI_DEFINE_HANDLER_SYMBOL(convolution_kernel_gradient, convolution::kernel_gradient, of_convolution());

XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_moments, batch_norm::moments,
                              on_threads().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_apply, batch_norm::apply,
                              on_threads().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Arg<Floats>().Ret<Floats>().Attr<bool>("relu"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_gradient_sums, batch_norm::gradient_sums,
                              on_threads().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Ret<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_input_gradient, batch_norm::input_gradient,
                              on_threads().Arg<Floats>().Arg<Floats>().Arg<Floats>().Arg<Floats>()
                                  .Arg<Floats>().Arg<Floats>().Ret<Floats>());

// Whether oneDNN has more than its reference code for a convolution and both of its gradients.
extern "C" bool is_fast_convolution(const convolution::Geometry* geometry) {
  using namespace convolution;
  try {
    OneThread alone;
    for (Pass pass : {kForward, kInputGradient, kKernelGradient})
      if (!Plan(pass, *geometry, geometry->kernel(false)).is_fast) return false;
    return true;
  } catch (const dnnl::error&) {
    return false;
  }
}
