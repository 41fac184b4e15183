# toy_ddp with as little compiling as can be, for `./dev demo`. The sources are joined in batches,
# so that the headers are parsed a few times only, and what toy_ddp never calls is left out.
# If an edited toy_ddp calls more, it fails to link, and ./dev builds the whole library instead.

get_target_property(sources lockstep_core SOURCES)
set(needed "")
foreach(source IN LISTS sources)
  file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
  if(path MATCHES "^(tensor/formats/|autograd/(ops/|gradcheck|graphviz)|nn/|dist/elastic|dist/trainer)"
     AND NOT path MATCHES "^autograd/ops/(attention|elementwise|images|indexing|losses|matmul|norms|reductions|views)"
     AND NOT path MATCHES "^nn/(data/loader|dropout|layers|module|optim)")
    continue()
  elseif(path MATCHES "^(kernels|tensor)/")
    set(batch tensors)
  elseif(path MATCHES "^(autograd|nn)/")
    set(batch autograd)
  elseif(path MATCHES "^dist/(os|wire|rendezvous|launcher|monitor)/")
    set(batch launcher)
  else()
    set(batch collectives)
  endif()
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${batch})
  list(APPEND needed ${source})
endforeach()
set_target_properties(lockstep_core PROPERTIES SOURCES "${needed}" UNITY_BUILD_MODE GROUP)
target_compile_options(lockstep_baseline PRIVATE -O1)

add_library(demo_cli OBJECT)
lockstep_sources(demo_cli apps/cli/*.cpp)
add_library(demo_main OBJECT apps/toy_ddp.cpp)
foreach(target demo_cli demo_main)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE lockstep_internal CLI11::CLI11)
  target_compile_options(${target} PRIVATE -O0)
endforeach()

# Linked apart from `all`, so that ./dev can tell a mistake in the code from a missing part. The
# linker drops unused functions, and with them their calls into what was left out.
add_executable(toy_ddp EXCLUDE_FROM_ALL)
target_link_libraries(toy_ddp PRIVATE demo_main demo_cli lockstep)
target_link_options(toy_ddp PRIVATE LINKER:$<IF:$<PLATFORM_ID:Darwin>,-dead_strip,--gc-sections>)
