cmake_minimum_required(VERSION 3.26)
project(jaxsoftmax LANGUAGES NONE)

# check_language(CUDA) would take a broken nvcc for a missing one, and drop the kernels unasked.
set(NVCC $ENV{CUDACXX})
find_program(NVCC nvcc PATHS /usr/local/cuda/bin NO_CACHE)
if(NVCC AND LINUX)
  set(kernels_by_default ON)
endif()
option(JAXSOFTMAX_CUDA "Build the CUDA kernels" ${kernels_by_default})
if(NOT JAXSOFTMAX_CUDA)
  message(STATUS "jaxsoftmax: building the pure-JAX package, without CUDA kernels")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${NVCC}")
endif()
# Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for newer GPUs.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CXX CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.6)
  message(FATAL_ERROR
    "The kernels need CUDA 12.6 or newer, but ${CMAKE_CUDA_COMPILER} is "
    "${CMAKE_CUDA_COMPILER_VERSION}. Name another in CUDACXX, or install the pure-JAX package "
    "with JAXSOFTMAX_CUDA=OFF.")
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(CUDAToolkit REQUIRED)
find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0], end='/include')"
  OUTPUT_VARIABLE xla_include_dir COMMAND_ERROR_IS_FATAL ANY)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__version__, end='')"
  OUTPUT_VARIABLE jaxlib_version COMMAND_ERROR_IS_FATAL ANY)
set_source_files_properties(cuda/module.cc PROPERTIES
  COMPILE_DEFINITIONS JAXSOFTMAX_JAXLIB_VERSION="${jaxlib_version}")

nanobind_add_module(_cuda STABLE_ABI FREE_THREADED NOMINSIZE
  cuda/module.cc cuda/launch_interface.cc cuda/common/device.cu cuda/common/memmove.cu)
target_include_directories(_cuda PRIVATE cuda)
target_include_directories(_cuda SYSTEM PRIVATE "${xla_include_dir}")
target_link_libraries(_cuda PRIVATE CUDA::cudart_static)

# add_operator_family(<name> SOURCES <file>... [ARCHITECTURES <arch>...] [CUDA_OPTIONS <flag>...])
# Adds an object library to the module. ARCHITECTURES defaults to CMAKE_CUDA_ARCHITECTURES.
function(add_operator_family name)
  cmake_parse_arguments(PARSE_ARGV 1 family "" "" "SOURCES;ARCHITECTURES;CUDA_OPTIONS")
  add_library(${name} OBJECT ${family_SOURCES})
  if(family_ARCHITECTURES)
    set_target_properties(${name} PROPERTIES CUDA_ARCHITECTURES "${family_ARCHITECTURES}")
  endif()
  # Inline XLA FFI symbols must not bind to those of another extension built for another jaxlib.
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${family_CUDA_OPTIONS}>")
  target_include_directories(${name} PRIVATE cuda)
  target_include_directories(${name} SYSTEM PRIVATE "${xla_include_dir}")
  target_link_libraries(${name} PRIVATE CUDA::cudart_static)
  target_link_libraries(_cuda PRIVATE ${name})
endfunction()

# instantiate(<list> MACRO <name> VALUES <value>... SOURCES <file without .cu>...)
# Appends one translation unit per source and value of the macro to <list>, so that a header edit
# rebuilds only the sources that include it, and the values compile in parallel.
function(instantiate units)
  cmake_parse_arguments(PARSE_ARGV 1 unit "" "MACRO" "VALUES;SOURCES")
  foreach(source IN LISTS unit_SOURCES)
    foreach(value IN LISTS unit_VALUES)
      set(path "${CMAKE_CURRENT_BINARY_DIR}/instantiations/${source}_${value}.cu")
      file(CONFIGURE OUTPUT "${path}"
        CONTENT "#define ${unit_MACRO} ${value}\n#include \"${source}.cu\"\n")
      list(APPEND ${units} "${path}")
    endforeach()
  endforeach()
  return(PROPAGATE ${units})
endfunction()

instantiate(softmax_units MACRO JAXSOFTMAX_OP
  VALUES Softmax LogSoftmax SoftmaxGrad LogSoftmaxGrad SoftmaxGradFromLogits
  SOURCES softmax/strided/kernels softmax/contiguous/kernels softmax/register_kernels)
instantiate(attention_units MACRO JAXSOFTMAX_ARITHMETIC
  VALUES kFloat16 kBfloat16 kTf32 kTf32x3
  SOURCES attention/sm80/backward attention/sm80/forward)
instantiate(attention_sm90_units MACRO JAXSOFTMAX_ARITHMETIC
  VALUES kFloat16 kBfloat16
  SOURCES attention/sm90/backward attention/sm90/forward)

# Without --ftz, float32 subnormals would add three instructions to every exponential.
add_operator_family(softmax
  SOURCES cuda/softmax/ffi.cc ${softmax_units}
  CUDA_OPTIONS --ftz=true)
add_operator_family(row_statistics
  SOURCES cuda/row_statistics/ffi.cc cuda/row_statistics/forward.cu cuda/row_statistics/backward.cu
  CUDA_OPTIONS --ftz=true)
add_operator_family(attention
  SOURCES cuda/attention/ffi.cc ${attention_units}
  CUDA_OPTIONS --ftz=true)
# wgmma exists only in sm_90a, which runs on no other GPU and so gains nothing from PTX.
add_operator_family(attention_sm90
  SOURCES ${attention_sm90_units}
  ARCHITECTURES 90a-real
  CUDA_OPTIONS --ftz=true)
add_operator_family(sampling SOURCES cuda/sampling/ffi.cc cuda/sampling/kernel.cu)

install(TARGETS _cuda LIBRARY DESTINATION jaxsoftmax)
