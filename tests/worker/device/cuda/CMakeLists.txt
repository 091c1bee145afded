find_package(CUDAToolkit REQUIRED QUIET)
add_subdirectory(simulation)

paceline_test(cuda
  SOURCES convolution/convolution_graph_test.cpp kernels/fold_test.cpp
          kernels/reduction_test.cpp
          libraries/descriptors_test.cpp libraries/libraries_test.cpp
          simulated_cudnn_test.cpp simulated_selftest_test.cpp simulated_step_test.cpp
          simulated_test.cpp
  LIBRARIES paceline_cuda_host paceline_cuda_kernels paceline_gpus paceline_job_support paceline_nn)
target_compile_definitions(cuda_test PRIVATE BUILT_CUDNN="${PACELINE_CUDNN_LIBRARY}")
target_compile_definitions(cuda_test PRIVATE SIMULATED_MODULE="$<TARGET_FILE:simulated_cuda>")
add_dependencies(cuda_test simulated_cuda)

paceline_program(prepare_layer SOURCES prepare_layer.cpp LIBRARIES paceline_gpus)
target_compile_definitions(cuda_test PRIVATE PREPARE_LAYER="$<TARGET_FILE:prepare_layer>")
add_dependencies(cuda_test prepare_layer)
