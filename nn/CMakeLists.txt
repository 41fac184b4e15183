lockstep_sources(lockstep_core *.cpp detail/*.cpp data/*.cpp data/detail/*.cpp)
