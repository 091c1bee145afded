#pragma once

// Label files that lie with a folder, where the user gave the folder.

#include <cstddef>
#include <filesystem>
#include <vector>

#include "worker/data/dataset/dataset.h"

namespace paceline {

// The annotations that stand for Tiny ImageNet's val/, if `folder` is laid out so.
std::vector<std::filesystem::path> find_annotations(const std::filesystem::path& folder,
                                                    Split split);

// Throws Error, which tells how to label the images that lie directly in `folder`.
[[noreturn]] void refuse_flat_folder(const std::filesystem::path& folder);

// Throws Error if a label file in `folder` shows that its `class_folders` are only parts of one
// heap of images, as images_1/ and images_2/ are.
void check_against_label_files(const std::filesystem::path& folder, std::size_t class_folders);

}  // namespace paceline
