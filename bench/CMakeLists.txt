paceline_program(paceline-bench-exchange
  SOURCES exchange_main.cpp
  LIBRARIES paceline_kvstore paceline_nn paceline_program)

paceline_program(paceline-bench-server
  SOURCES server_main.cpp
  LIBRARIES paceline_kvstore paceline_program paceline_server_core)

paceline_program(paceline-bench-accounting
  SOURCES accounting_main.cpp ../server/accountant.cpp
  LIBRARIES paceline_files paceline_kvstore paceline_program paceline_scheduler_core
            paceline_transport)
