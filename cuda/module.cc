// jaxsoftmax._cuda: exports the FFI handlers and the device query to Python.
#include <nanobind/nanobind.h>

#include "common/device.h"
#include "ffi/registry.h"

namespace jaxsoftmax {
// Each operator family defines one in its ffi.cc.
void register_softmax(HandlerRegistry& registry);
void register_row_statistics(HandlerRegistry& registry);
void register_attention(HandlerRegistry& registry);
void register_sampling(HandlerRegistry& registry);
void export_launch_interface(nanobind::module_& module);  // In launch_interface.cc.
}  // namespace jaxsoftmax

namespace nb = nanobind;
using namespace jaxsoftmax;

NB_MODULE(_cuda, module) {
  HandlerRegistry registry;
  register_softmax(registry);
  register_row_statistics(registry);
  register_attention(registry);
  register_sampling(registry);
  nb::dict handlers;
  for (const auto& [target, handler] : registry) {
    handlers[target.c_str()] = nb::capsule(reinterpret_cast<void*>(handler));
  }
  module.attr("handlers") = handlers;
  module.attr("jaxlib_version") = JAXSOFTMAX_JAXLIB_VERSION;

  export_launch_interface(module);

  nb::class_<DeviceProperties>(module, "DeviceProperties")
      .def_ro("sm_count", &DeviceProperties::sm_count)
      .def_ro("shared_memory_bytes", &DeviceProperties::shared_memory_bytes)
      .def_ro("max_cluster_size", &DeviceProperties::max_cluster_size)
      .def_ro("compute_capability", &DeviceProperties::compute_capability);
  module.attr("has_cluster_code") = has_cluster_code();
  // Loading device code can wait for running programs, whose callbacks need the GIL.
  module.def("query_device", &query_device, nb::call_guard<nb::gil_scoped_release>());
}
