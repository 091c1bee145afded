# A project of its own, built against an installed Paceline:
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
#   paceline launch -n 2 build/logistic_regression
cmake_minimum_required(VERSION 3.22)
project(logistic_regression LANGUAGES CXX)

find_package(paceline 0.1 REQUIRED)

add_executable(logistic_regression main.cpp)
target_link_libraries(logistic_regression PRIVATE paceline::kvstore)
