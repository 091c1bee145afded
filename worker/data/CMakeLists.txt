paceline_library(data
  SOURCES augmentation.cpp batch_buffers.cpp class_names.cpp colour_jitter.cpp colour_kernel.cpp
          cpu_placement.cpp data_files.cpp data_order.cpp dataset.cpp file_formats.cpp file_scan.cpp
          folder_dataset.cpp huffman_scan.cpp idx_dataset.cpp idx_stream.cpp image_cache.cpp
          image_decoder.cpp image_format.cpp image_records.cpp index_cache.cpp index_file.cpp
          input_trial.cpp jpeg_decoder.cpp loader.cpp path_patterns.cpp pixels.cpp png_decoder.cpp
          pool_sizer.cpp record_dataset.cpp record_indexing.cpp recordio.cpp relabelling.cpp
          resize_kernel.cpp resizer.cpp sample_decoder.cpp sample_index.cpp split_names.cpp
          text_file.cpp tf_example.cpp tfrecord.cpp pack/image_packer.cpp pack/jpeg_encoder.cpp
  PUBLIC paceline_common
  PRIVATE Boost::headers JPEG::JPEG PNG::PNG ZLIB::ZLIB PkgConfig::Highway)
set_source_files_properties(colour_kernel.cpp resize_kernel.cpp PROPERTIES
  COMPILE_OPTIONS "-O3;-ffp-contract=off")

paceline_library(pack
  SOURCES pack/image_list.cpp pack/listed_dataset.cpp pack/packing.cpp pack/record_writer.cpp
  PUBLIC paceline_data)

paceline_program(paceline-pack
  SOURCES pack/main.cpp
  LIBRARIES paceline_pack paceline_common)
