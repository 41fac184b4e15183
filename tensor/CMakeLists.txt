lockstep_sources(lockstep_core *.cpp detail/*.cpp formats/*.cpp)
