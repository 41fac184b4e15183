lockstep_sources(lockstep_core *.cpp detail/*.cpp functional/*.cpp data/*.cpp data/detail/*.cpp)
