# Everything that ./run needs, for users without root. See docs/install.md.
name: paceline
channels:
  - conda-forge
  - nodefaults
dependencies:
  - binutils
  - c-compiler
  - cxx-compiler
  - cmake >=3.22
  - ninja
  - ccache
  - patchelf
  - pkg-config
  - catch2 >=3
  - cli11
  - cppzmq
  - dlpack
  - fmt
  - giflib
  - isa-l
  - libabseil
  - libboost-devel
  - libhwloc >=2.5
  - libhwy
  - libjpeg-turbo
  - libpng
  - libprotobuf
  - libsodium
  - libtiff >=4.5
  - libutf8proc
  - libwebp-base
  - nlohmann_json
  - onednn >=3
  - openssl >=3
  - utfcpp
  - zlib
  - python >=3.10
  - pip
  - pybind11
