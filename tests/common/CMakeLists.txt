paceline_test(common
  SOURCES .
  LIBRARIES paceline_nn paceline_run paceline_transport PkgConfig::Highway PkgConfig::Sodium cppzmq)
