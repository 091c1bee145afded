find_package(OpenMP REQUIRED COMPONENTS CXX)

paceline_library(cpu_device
  SOURCES adaptive_average_pool.cpp add.cpp batch_norm.cpp channel_arrays.cpp channel_loops.cpp
          convolution.cpp cpu_device.cpp cpu_kernel.cpp cpu_stream.cpp dense.cpp
          direct_convolution.cpp dropout.cpp host_memory.cpp linear_kernel.cpp
          local_response_norm.cpp matrix.cpp max_pool.cpp normalize.cpp onednn.cpp
          patch_convolution.cpp patches.cpp softmax_loss.cpp winograd_convolution.cpp
          winograd_transforms.cpp
  PUBLIC paceline_device
  PRIVATE OpenMP::OpenMP_CXX PkgConfig::Highway "${PACELINE_DNNL_LIBRARY}")
target_include_directories(paceline_cpu_device SYSTEM PRIVATE "${PACELINE_DNNL_INCLUDE}")
set_source_files_properties(channel_loops.cpp winograd_transforms.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off;-fno-trapping-math")
