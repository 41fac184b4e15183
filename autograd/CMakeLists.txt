lockstep_sources(lockstep_core *.cpp detail/*.cpp ops/*.cpp fast/*.cpp)
