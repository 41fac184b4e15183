lockstep_sources(lockstep_core *.cpp */*.cpp)
