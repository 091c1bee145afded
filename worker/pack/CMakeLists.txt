paceline_library(pack
  SOURCES packing.cpp record_writer.cpp
  PUBLIC paceline_data
  PRIVATE Boost::headers)

paceline_program(paceline-pack SOURCES main.cpp LIBRARIES paceline_pack)
