if(TARGET simulated_cuda)
  set(environment "SIMULATED_MODULE=set:$<TARGET_FILE:simulated_cuda>")
endif()
paceline_pytest(python ${environment})
