add_library(simulated_cuda MODULE)
paceline_sources(simulated_cuda 1 .)
if(NOT PACELINE_NCCL_INCLUDE)
  set_source_files_properties(nccl.cpp PROPERTIES HEADER_FILE_ONLY ON)
endif()
target_link_libraries(simulated_cuda PRIVATE paceline_cuda_host paceline_cpu_device
                                             "${PACELINE_CUDNN_LIBRARY}")
# Its own definitions must win over the real cuDNN's.
target_link_options(simulated_cuda PRIVATE "LINKER:-Bsymbolic")
