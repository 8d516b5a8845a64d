// The library's exports. They are one translation unit, as the headers dominate the compile time.
#include "batch_norm.h"
#include "convolution.h"
#include "convolution_check.h"
#include "dense.h"
#include "pooling.h"

static auto on_threads() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

static auto with_geometry() { return on_threads().Attr<ffi::Span<const int64_t>>("geometry"); }

static auto of_two_arrays() { return with_geometry().Arg<Floats>().Arg<Floats>().Ret<Floats>(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(convolution_forward, convolution::with_kernel<convolution::kForward>,
                              of_two_arrays());
XLA_FFI_DEFINE_HANDLER_SYMBOL(convolution_input_gradient,
                              convolution::with_kernel<convolution::kInputGradient>,
                              of_two_arrays());
XLA_FFI_DEFINE_HANDLER_SYMBOL(convolution_kernel_gradient, convolution::kernel_gradient,
                              of_two_arrays());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    dense_product, dense::product,
    on_threads().Arg<Floats>().Arg<ffi::Buffer<ffi::BF16>>().Ret<Floats>().Attr<int64_t>("axis"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(pooling_forward, pooling::forward,
                              with_geometry().Arg<Floats>().Ret<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pooling_gradient, pooling::gradient, of_two_arrays());

XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_moments, batch_norm::moments,
                              on_threads().Arg<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_apply, batch_norm::apply,
                              on_threads()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Ret<Floats>()
                                  .Attr<bool>("relu"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_gradient_sums, batch_norm::gradient_sums,
                              on_threads()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Ret<Floats>()
                                  .Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_input_gradient, batch_norm::input_gradient,
                              on_threads()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Arg<Floats>()
                                  .Ret<Floats>());

extern "C" bool is_usable_convolution(const Geometry* geometry) {
  return convolution::is_usable(*geometry);
}
