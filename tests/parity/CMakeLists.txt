# For check_torchvision.py, behind `./run parity`, and for the test of examples/predict.py.
paceline_program(logits_probe
  SOURCES logits_probe.cpp
  LIBRARIES paceline_nn paceline_cpu_device paceline_common)

# For check_loader.py, and for the tests of image formats.
paceline_program(pixels_probe SOURCES pixels_probe.cpp LIBRARIES paceline_data)
