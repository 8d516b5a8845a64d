// The library's exports. They are one translation unit, as the headers dominate the compile time.
#include "attention.h"
#include "batch_norm.h"
#include "conv_pool.h"
#include "convolution.h"
#include "convolution_check.h"
#include "dense.h"
#include "pooling.h"

static auto on_threads() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>(); }

static auto with_geometry() { return on_threads().Attr<ffi::Span<const int64_t>>("geometry"); }

static auto of_two_arrays() { return with_geometry().Arg<Numbers>().Arg<Numbers>(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(convolution_forward, convolution::with_kernel<convolution::kForward>,
                              of_two_arrays().Ret<Numbers>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(convolution_input_gradient,
                              convolution::with_kernel<convolution::kInputGradient>,
                              of_two_arrays().Ret<Numbers>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(convolution_kernel_gradient, convolution::kernel_gradient,
                              of_two_arrays().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    dense_product, dense::product,
    on_threads().Arg<Floats>().Arg<ffi::Buffer<ffi::BF16>>().Ret<Floats>().Attr<int64_t>("axis"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(pooling_forward, pooling::forward,
                              with_geometry().Arg<Floats>().Ret<Floats>().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(pooling_gradient, pooling::gradient,
                              with_geometry().Arg<Floats>().Arg<Floats>().Ret<Floats>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    conv_pool_forward, conv_pool::forward,
    with_geometry().Arg<Floats>().Arg<Floats>().Ret<Floats>().Ret<conv_pool::Places>());

static auto of_pooled() {
  return with_geometry().Arg<Floats>().Arg<conv_pool::Places>().Arg<Floats>().Ret<Floats>();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(conv_pool_input_gradient, conv_pool::input_gradient, of_pooled());
XLA_FFI_DEFINE_HANDLER_SYMBOL(conv_pool_kernel_gradient, conv_pool::kernel_gradient, of_pooled());

template <typename Binding>
static auto clamped(Binding binding) {
  return std::move(binding).template Attr<float>("floor").template Attr<float>("ceiling");
}

static auto of_numbers() { return on_threads().Arg<Numbers>(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_moments, batch_norm::moments, of_numbers().Ret<Floats>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_apply, batch_norm::apply,
                              clamped(of_numbers().Arg<Floats>().Arg<Numbers>().Ret<Numbers>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    batch_norm_gradient_sums, batch_norm::gradient_sums,
    clamped(of_numbers().Arg<Numbers>().Arg<Numbers>().Arg<Floats>().Ret<Numbers>().Ret<Floats>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(batch_norm_input_gradient, batch_norm::input_gradient,
                              clamped(of_numbers().Arg<Numbers>().Arg<Floats>().Ret<Numbers>()));

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    dense_half_product, dense::half_product,
    of_numbers().Arg<Numbers>().Ret<Numbers>().Attr<int64_t>("a_axis").Attr<int64_t>("b_axis"));

static auto of_heads() { return of_numbers().Arg<Numbers>().Arg<Numbers>(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    attention_forward, attention::forward,
    of_heads().Arg<attention::Mask>().Ret<Numbers>().Attr<bool>("causal"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(attention_gradient, attention::gradient,
                              of_heads()
                                  .Arg<Numbers>()
                                  .Arg<attention::Mask>()
                                  .Ret<Numbers>()
                                  .Ret<Numbers>()
                                  .Ret<Numbers>()
                                  .Attr<bool>("causal"));

extern "C" bool is_usable_convolution(const Geometry* geometry) {
  return convolution::is_usable(*geometry);
}

extern "C" bool computes_in_bfloat16() { return has_bfloat16(); }

extern "C" int lanes() { return kLanes; }
