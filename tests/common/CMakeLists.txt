paceline_test(common SOURCES . LIBRARIES paceline_nn paceline_transport PkgConfig::Highway cppzmq)
