/* A mock of `ssh HOST COMMAND` that runs the command here and connects to nothing. */
#include <stdlib.h>

int main(int argc, char **argv)
{
    return argc != 3 || system(argv[2]) != 0;
}
