# shellcheck shell=bash
# What `./dev windows` needs beyond packages.sh: the libraries for cmake/mingw.cmake, and the zip.

windows=$PWD/build/windows

# debian_source FOLDER PACKAGE: unpacks the package's upstream sources there. It needs no root, and
# leaves the system's lists alone.
debian_source() {
  local folder=$1 apt=$windows/libraries/apt options
  if [[ -d $folder ]] || ! command -v apt-get >/dev/null; then return; fi
  options=(-qq -o "Dir::Etc::SourceList=$apt/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$apt/lists" -o "Dir::Cache=$apt" -o "APT::Sandbox::User=$(id -un)")
  if [[ ! -d $apt ]]; then
    mkdir -p "$apt/lists/partial"
    # shellcheck disable=SC2016  # These are apt's variables.
    apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)' \
      'Created-By: Packages' "Codename: $(sed -n 's/^VERSION_CODENAME=//p' /etc/os-release)" \
      "Origin: $(sed -n 's/^NAME="\([A-Za-z]*\).*/\1/p' /etc/os-release)" | sort -u >"$apt/sources.list"
    apt-get "${options[@]}" update >&2 || true
  fi
  if (cd "$apt" && apt-get "${options[@]}" source --download-only "$2" >&2); then
    mkdir -p "$folder"
    tar -xf "$apt/$2"_*.orig.tar.?z -C "$folder" --strip-components=1
  fi
}

# host_folder LINK FOLDER: the host's copy of a library that is only headers or sources.
host_folder() { if [[ -d $2 ]]; then mkdir -p "$(dirname "$1")" && ln -sfn "$2" "$1"; fi; }

# CMake downloads whatever is not found here.
gather_windows_libraries() {
  local sources=$windows/libraries/sources
  CONDA_SUBDIR=win-64 conda_forge "$windows/libraries/conda" libiconv libjpeg-turbo libpng pcre2
  host_folder "$sources/EIGEN" /usr/include/eigen3
  host_folder "$sources/CLI11/include/CLI" /usr/include/CLI
  host_folder "$sources/JSON/single_include/nlohmann" /usr/include/nlohmann
  host_folder "$sources/GOOGLETEST" /usr/src/googletest
  debian_source "$sources/FMT" fmtlib
  debian_source "$sources/UTF8PROC" utf8proc
}

# Those of the libraries that are in the programs, or beside them.
copy_licenses() {
  local to=$1 libraries=$windows/libraries package folder
  mkdir -p "$to"
  for package in libiconv libjpeg-turbo libpng libzlib pcre2 vc14_runtime; do
    folder=$(sed -n 's/.*"extracted_package_dir": "\(.*\)".*/\1/p' \
      "$libraries/conda/conda-meta/$package"-[0-9]*.json)
    if [[ -d $folder/info/licenses ]]; then cp -r "$folder/info/licenses" "$to/$package"; fi
  done
  for package in libcli11-dev libeigen3-dev libfmt-dev libutf8proc-dev nlohmann-json3-dev \
    mingw-w64-common gcc-mingw-w64-base; do
    folder=/usr/share/doc/$package
    if [[ -f $folder/copyright ]]; then cp "$folder/copyright" "$to/${package%-dev}.txt"; fi
  done
}

# Prints the zip's path. It holds the installed tree, with the DLLs that Windows itself lacks.
pack_windows_zip() {
  local name stage=$windows/unpacked
  name=$(sed -n 's/^set(CPACK_PACKAGE_FILE_NAME "\(.*\)")/\1/p' "$windows/CPackConfig.cmake")
  rm -rf "$stage"
  cmake --install "$windows" --prefix "$stage/$name" --strip >/dev/null
  cp "$windows"/libraries/conda/Library/bin/{charset,iconv,jpeg8,libpng16,pcre2-8,vcruntime140,zlib}.dll \
    "$stage/$name/bin"
  copy_licenses "$stage/$name/share/doc/lockstep/licenses"
  (cd "$stage" && cmake -E tar cf "../$name.zip" --format=zip "$name")
  echo "$windows/$name.zip"
}
