paceline_test(cluster
  SOURCES connection_test.cpp doctor_test.cpp encryption_test.cpp failover_test.cpp
          lost_hosts_test.cpp mock_ssh.cpp namespace_test.cpp recovery_test.cpp resets.cpp
          script_test.cpp secret_test.cpp soak_test.cpp ssh_test.cpp test_hosts.cpp
  LIBRARIES paceline_job_support)
