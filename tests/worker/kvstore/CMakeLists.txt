paceline_test(kvstore
  SOURCES arrays_test.cpp coding_test.cpp device_test.cpp host_rounds_test.cpp kvstore_test.cpp staging_test.cpp
  LIBRARIES paceline_cpu_device paceline_common paceline_kvstore paceline_server_core
            PkgConfig::Highway)
