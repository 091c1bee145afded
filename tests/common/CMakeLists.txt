paceline_test(common
  SOURCES arithmetic_test.cpp chunk_layout_test.cpp endpoint_test.cpp program_test.cpp
          message_growth_test.cpp transport_test.cpp uplink_test.cpp
  LIBRARIES paceline_nn paceline_program paceline_run_directory paceline_transport
            PkgConfig::Highway cppzmq)
