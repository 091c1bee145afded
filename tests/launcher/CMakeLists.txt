paceline_test(launcher SOURCES cause_test.cpp hosts_test.cpp transcript_test.cpp LIBRARIES paceline_launcher)
