paceline_test(launcher SOURCES . LIBRARIES paceline_launcher)
