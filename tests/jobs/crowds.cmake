# So many processes would keep another test's from the cores for longer than its timeouts allow.
set_tests_properties("jobs:64 workers and 16 servers start and train and exit" PROPERTIES RUN_SERIAL ON)
