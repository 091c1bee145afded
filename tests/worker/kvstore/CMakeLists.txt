paceline_test(kvstore
  SOURCES .
  LIBRARIES paceline_cpu_device paceline_kvstore paceline_scheduler_core paceline_server_core
            nlohmann_json::nlohmann_json PkgConfig::Highway)
