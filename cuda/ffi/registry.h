// Creates the XLA FFI handlers that module.cc exports.
#pragma once

#include <map>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"

namespace jaxsoftmax {

namespace ffi = xla::ffi;

using HandlerRegistry = std::map<std::string, XLA_FFI_Handler*>;

// Registers kRun(call), where `call` is an aggregate of the values that kBind() binds, in order.
// kRun must serve one target, allow CUDA graph capture, and report errors by throwing.
template <auto kBind, auto kRun>
void register_handler(HandlerRegistry& registry, const char* target) {
  static const std::string prefix = std::string(target) + ": ";
  const auto run = [](auto... members) {
    try {
      kRun({members...});
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return ffi::Error::InvalidArgument(prefix + error.what());
    } catch (const std::exception& error) {
      return ffi::Error::Internal(prefix + error.what());
    }
  };
  static auto* const handler = kBind().To(run, {ffi::Traits::kCmdBufferCompatible}).release();
  registry[target] = [](XLA_FFI_CallFrame* frame) { return handler->Call(frame); };
}

}  // namespace jaxsoftmax
