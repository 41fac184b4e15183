# shellcheck shell=bash
# What ./dev and CI need from the system, and how they get it. Messages go to standard error.

# Without a `tool` nothing works. CMake fetches a missing `library`. Without an `extra`, some tests
# skip. A probe is a header, an absolute path or a command; "-" is a package that does not exist.
package_table() {
  cat <<'END'
name          kind    probe             apt-get               dnf               pacman        brew
c++           tool    c++               g++                   gcc-c++           gcc           -
cmake         tool    cmake             cmake                 cmake             cmake         cmake
make          tool    make              make                  make              make          -
eigen         library eigen3/Eigen/Core libeigen3-dev         eigen3-devel      eigen         eigen
cli11         library CLI/CLI.hpp       libcli11-dev          cli11-devel       cli11         cli11
fmt           library fmt/format.h      libfmt-dev            fmt-devel         fmt           fmt
json          library nlohmann/json.hpp nlohmann-json3-dev    json-devel        nlohmann-json nlohmann-json
zlib          library zlib.h            zlib1g-dev            zlib-devel        zlib          -
pcre2         library pcre2.h           libpcre2-dev          pcre2-devel       pcre2         pcre2
utf8proc      library utf8proc.h        libutf8proc-dev       utf8proc-devel    libutf8proc   utf8proc
gtest         library gtest/gtest.h     libgtest-dev          gtest-devel       gtest         googletest
jpeg          extra   jpeglib.h         libjpeg-dev           libjpeg-turbo-devel libjpeg-turbo jpeg-turbo
png           extra   png.h             libpng-dev            libpng-devel      libpng        libpng
git           extra   git               git                   git               git           git
pkg-config    extra   pkg-config        pkg-config            pkgconf           pkgconf       pkgconf
fashion-mnist extra   /usr/share/datasets/fashion-mnist dataset-fashion-mnist - -             -
mpi           extra   mpicxx            libopenmpi-dev        -                 openmpi       open-mpi
ip            extra   ip                iproute2              iproute           iproute2      -
dot           extra   dot               graphviz              graphviz          graphviz      graphviz
ninja         extra   ninja             ninja-build           ninja-build       ninja         ninja
ccache        extra   ccache            ccache                ccache            ccache        ccache
clang         extra   clang++           clang                 clang             clang         -
chromium      extra   chromium          chromium              chromium          chromium      -
qemu          extra   qemu-x86_64       qemu-user             qemu-user         qemu-user     -
file          extra   file              file                  file              file          -
dpkg-dev      extra   dpkg-shlibdeps    dpkg-dev              -                 -             -
clang-format  tool    clang-format      clang-format-19       clang-tools-extra clang         llvm
clang-tidy    tool    clang-tidy        clang-tidy-19         clang-tools-extra clang         llvm
arm-c++       tool    aarch64-linux-gnu-g++ g++-aarch64-linux-gnu -             aarch64-linux-gnu-gcc -
mingw         tool    x86_64-w64-mingw32-g++ g++-mingw-w64-x86-64-posix mingw64-gcc-c++ mingw-w64-gcc mingw-w64
mingw-zlib    extra   /usr/x86_64-w64-mingw32/lib/libz.a libz-mingw-w64-dev - -               -
wine          tool    wine              wine                  wine              wine          -
shellcheck    tool    shellcheck        shellcheck            ShellCheck        shellcheck    shellcheck
venv          tool    venv              python3-venv          python3           python        python
END
}

say() { echo "dev: $*" >&2; }

package_manager() {
  local manager
  for manager in apt-get dnf pacman brew; do
    if command -v $manager >/dev/null; then echo $manager && return; fi
  done
}

# Formatting differs between LLVM's versions, so 19 is taken wherever it can be had by name.
llvm_tool() {
  command -v "$1-19" && return
  case $(package_manager) in
    apt-get) return 1 ;;
    brew) command -v "$(brew --prefix llvm)/bin/$1" ;;
    *) command -v "$1" ;;
  esac
}

has_header() {
  local prefix prefixes
  IFS=: read -ra prefixes <<<"/usr:/usr/local:/opt/homebrew:${CMAKE_PREFIX_PATH:-}"
  for prefix in "${prefixes[@]}"; do
    if [[ -e $prefix/include/$1 ]]; then return; fi
  done
  return 1
}

is_present() {
  case $1 in
    /*) [[ -e $1 ]] ;;
    */* | *.h) has_header "$1" ;;
    clang-*) llvm_tool "$1" ;;
    venv) python3 -c 'import ensurepip' ;;
    *) command -v "$1" ;;
  esac >/dev/null 2>&1
}

as_root() {
  if [[ $EUID == 0 ]]; then
    "$@"
  elif ! command -v sudo >/dev/null; then
    return 1
  elif [[ -t 0 ]]; then
    sudo "$@"
  else
    sudo -n "$@"
  fi
}

install_together() {
  case $(package_manager) in
    apt-get)
      as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
      ;;
    dnf) as_root dnf install -y "$@" ;;
    pacman) as_root pacman -S --needed --noconfirm "$@" ;;
    brew) brew install "$@" ;;
    *) return 1 ;;
  esac >&2
}

# Installs as many of the packages as it can.
install_packages() {
  local package
  say "installing $*"
  case $(package_manager) in
    brew) ;;
    "") return 0 ;;
    *) as_root true || return 0 ;;  # Or a refused password would be asked for once per package.
  esac
  # One unreachable source fails the update, though the others will do.
  if [[ $(package_manager) == apt-get ]]; then as_root apt-get update -qq >&2 || true; fi
  if install_together "$@" || (($# == 1)); then return 0; fi
  # A package manager installs nothing if it lacks one name.
  say "trying them one at a time"
  for package in "$@"; do install_together "$package" || true; done
}

# missing KIND NAME...: the packages of that kind that are among the names and not installed.
missing() {
  local wanted=$1 name kind probe apt dnf pacman brew package
  shift
  while read -r name kind probe apt dnf pacman brew; do
    if [[ $kind != "$wanted" || " $* " != *" $name "* ]] || is_present "$probe"; then continue; fi
    case $(package_manager) in
      apt-get) package=$apt ;;
      dnf) package=$dnf ;;
      pacman) package=$pacman ;;
      brew) package=$brew ;;
      *) package=$name ;;
    esac
    if [[ $package != - ]]; then printf '%s ' "$package"; fi
  done < <(package_table)
}

# need NAME...: installs what is missing. Fails only if a tool cannot be had.
need() {
  local packages lacking
  read -ra packages <<<"$(missing tool "$@")$(missing library "$@")$(missing extra "$@")"
  if ((${#packages[@]} == 0)); then return; fi
  install_packages "${packages[@]}"
  lacking=$(missing tool "$@")
  if [[ -n $lacking ]]; then
    say "could not install these, and cannot go on without them: $lacking"
    say "install them with your package manager, as root, and run this again"
    return 1
  fi
  lacking=$(missing library "$@")
  if [[ -n $lacking ]]; then say "could not install ${lacking% }; CMake will download them"; fi
  lacking=$(missing extra "$@")
  if [[ -n $lacking ]]; then say "going on without ${lacking% }"; fi
}

# conda_forge FOLDER PACKAGE...: installs the newest releases there, unless the folder has them.
conda_forge() {
  local folder=$1 tool
  shift
  if [[ -f $folder/.asked-for && $(<"$folder/.asked-for") == "$*" ]]; then return; fi
  if ! tool=$(command -v micromamba || command -v mamba || command -v conda); then
    say "install micromamba, mamba or conda, to get these from conda-forge: $*"
    return 1
  fi
  say "installing from conda-forge, in $folder: $*"
  rm -rf "$folder"
  "$tool" create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge "$@" >&2 &&
    echo "$*" >"$folder/.asked-for"
}

sha256() { if command -v sha256sum >/dev/null; then sha256sum; else shasum -a 256; fi; }

# Prints the folder of Debian's package, or else of a download. Checksums are of the unzipped files.
fashion_mnist() {
  local folder=/usr/share/datasets/fashion-mnist name checksum file
  local url=https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion
  local cache=${XDG_CACHE_HOME:-$HOME/.cache}/lockstep/fashion-mnist
  if [[ ! -d $cache ]]; then need fashion-mnist; fi
  if [[ -d $folder ]]; then echo $folder && return; fi
  mkdir -p "$cache"
  while read -r name checksum; do
    file=$cache/$name.gz
    if [[ -f $file ]]; then continue; fi
    say "downloading $url/$name.gz"
    if ! curl -fsSL -o "$file.part" "$url/$name.gz" ||
      [[ $(gzip -dc <"$file.part" | sha256) != "$checksum "* ]]; then
      rm -f "$file.part"
      rmdir "$cache" 2>/dev/null || true
      say "could not get $name.gz. Install dataset-fashion-mnist, or put its files in $cache"
      return 1
    fi
    mv "$file.part" "$file"
  done <<'END'
train-images-idx3-ubyte c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888
train-labels-idx1-ubyte bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9
t10k-images-idx3-ubyte 5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b
t10k-labels-idx1-ubyte 0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34
END
  echo "$cache"
}
