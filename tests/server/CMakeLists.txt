paceline_test(server
  SOURCES accountant_test.cpp recovery_test.cpp shard_test.cpp update_test.cpp
          ../../server/accountant.cpp
  LIBRARIES paceline_server_core paceline_common paceline_kvstore)
