# Against an installed onehop: cmake -S examples -B /tmp/out -DCMAKE_PREFIX_PATH=<its PREFIX>
cmake_minimum_required(VERSION 3.13)
project(launcher C)

find_package(onehop 0.1 REQUIRED)
add_executable(launcher launcher.c)
target_link_libraries(launcher PRIVATE onehop::onehop)
