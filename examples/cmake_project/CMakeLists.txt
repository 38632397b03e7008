cmake_minimum_required(VERSION 3.22)
project(publish_and_follow LANGUAGES CXX)

find_package(sparsesync 0.1 REQUIRED)

add_executable(publish_and_follow publish_and_follow.cc)
target_link_libraries(publish_and_follow PRIVATE sparsesync::sparsesync)
