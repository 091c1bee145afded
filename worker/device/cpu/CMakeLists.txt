find_package(OpenMP REQUIRED COMPONENTS CXX)

paceline_library(cpu_device
  SOURCES .
  PUBLIC paceline_device
  PRIVATE OpenMP::OpenMP_CXX PkgConfig::Highway "${PACELINE_DNNL_LIBRARY}")
# They were made without OpenMP.
set_target_properties(paceline_cpu_device PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
target_include_directories(paceline_cpu_device SYSTEM PRIVATE "${PACELINE_DNNL_INCLUDE}")
paceline_compile_apart("-O3;-ffp-contract=off;-fno-trapping-math"
  channel_loops.cpp winograd_transforms.cpp)
