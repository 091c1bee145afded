paceline_test(server
  SOURCES rows row_sum_test.cpp
          collective_test.cpp server_accounts_test.cpp recovery_test.cpp replica_test.cpp shard_test.cpp
          table_memory_watch_test.cpp replication_log_test.cpp update_test.cpp ../../server/daemon/server_accounts.cpp
  LIBRARIES paceline_server_core paceline_common paceline_kvstore)
