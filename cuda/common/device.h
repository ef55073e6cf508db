// The device properties that Python needs to choose a launch configuration.
#pragma once

namespace jaxsoftmax {

struct DeviceProperties {
  int sm_count;
  int shared_memory_bytes;  // Per SM.
  int max_cluster_size;     // Launchable with any block size; 1 without cluster support.
  int compute_capability;   // Of the hardware, such as 90 or 120, whichever code the driver loads.
};

// Throws std::runtime_error with CUDA's message, also if the build has no code for the device.
DeviceProperties query_device(int ordinal);

// Whether the build targets an architecture with thread block clusters.
bool has_cluster_code();

}  // namespace jaxsoftmax
