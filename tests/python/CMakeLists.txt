# One CTest test for each file, so that PyTorch is imported once for all of its cases.
if(NOT TARGET paceline_native)
  add_test(NAME python:package COMMAND "${CMAKE_COMMAND}" -E echo "SKIPPED: it was not built")
  set_tests_properties(python:package PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED:")
  return()
endif()

set(environment "PYTHONPATH=path_list_prepend:${PROJECT_BINARY_DIR}/python")
if(TARGET simulated_cuda)
  list(APPEND environment "SIMULATED_MODULE=set:$<TARGET_FILE:simulated_cuda>")
endif()
file(GLOB files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" test_*.py)
foreach(file IN LISTS files)
  string(REGEX REPLACE "^test_(.*)\\.py$" "python:\\1" name "${file}")
  add_test(NAME ${name}
           COMMAND "${PACELINE_TEST_PYTHON}" -m pytest -q -rs -p no:cacheprovider "${file}"
           WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  # They are the longest, and COST starts them first, so that no core idles at the end.
  set_tests_properties(${name} PROPERTIES
    TIMEOUT 600 COST 60 ENVIRONMENT_MODIFICATION "${environment}")
endforeach()
