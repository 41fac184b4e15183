lockstep_sources(lockstep_core *.cpp detail/*.cpp cpu/*.cpp)
