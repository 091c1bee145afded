paceline_test(simulation
  SOURCES deadlock_test.cpp elastic_job.cpp elastic_test.cpp failover_test.cpp
          last_checkpoint_test.cpp local_job.cpp local_steps_test.cpp
          protocol_test.cpp simulated_job.cpp simulated_servers.cpp table_job.cpp
          tables_test.cpp whole_step_test.cpp
  LIBRARIES paceline_kvstore paceline_scheduler_core paceline_server_core)
