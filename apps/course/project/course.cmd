@echo off
rem What ./course does, for Windows.
setlocal
cd /d "%~dp0"
if not exist build\grader.exe (
  echo Building the course. Later builds compile only what you change. 1>&2
  cmake -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_CXX_FLAGS_RELEASE= >NUL || exit /b 1
)
cmake --build build >build\log 2>&1 || (
  type build\log 1>&2
  echo No check can run until every file compiles. Mend the first error above. 1>&2
  exit /b 1
)
build\grader.exe %*
