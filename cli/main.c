/* The command line. */
#include "cli/cli.h"

#include <getopt.h>
#include <limits.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "bench/bench.h"

static const char usage[] =
    "usage: tensorferry info\n"
    "       tensorferry inspect PATH\n"
    "       tensorferry load PATH [--device D] [--dtype T] [--verify] [--read MODE]\n"
    "       tensorferry convert PATH OUT [--dtype T] [--max-shard-size SIZE]\n"
    "       tensorferry bench [NAME...] [--device D] [--dir FOLDER]\n";

static const char help[] =
    "\n"
    "  info      list the devices and the engine's settings\n"
    "  inspect   check a checkpoint and list its tensors\n"
    "  load      load a checkpoint onto a device, and report the rate\n"
    "  convert   write a checkpoint again, with another dtype or other shards\n"
    "  bench     measure this machine, beside baselines\n"
    "\n"
    "PATH is a safetensors, PyTorch, GGUF or NumPy file, a shard index or a model folder.\n"
    "It may be a URL: http://, https://, s3://bucket/key or hf://org/name[@revision][/path].\n"
    "OUT is a .safetensors file, a shard index or a model folder.\n"
    "\n"
    "  --device D     cpu, cuda or cuda:N (default: the first GPU, or else the CPU)\n"
    "  --dtype T      cast floating tensors to T, such as bfloat16, float16 or float32\n"
    "  --max-shard-size SIZE\n"
    "                 the most data in one file, such as 5GB (default: all in one)\n"
    "  --verify       read the device's copy back, and compare it with the file\n"
    "  --read MODE    auto (default), buffered or direct\n"
    "  --dir FOLDER   where to put a temporary 4 GB checkpoint (default: /var/tmp)\n"
    "  --json         report in JSON\n"
    "  --help, --version\n"
    "\n"
    "Benchmarks (default: all):\n";

static const struct option options[] = {
    {"device", required_argument, NULL, 'd'},
    {"verify", no_argument, NULL, 'v'},
    {"read", required_argument, NULL, 'r'},
    {"dir", required_argument, NULL, 'f'},
    {"json", no_argument, NULL, 'j'},
    {"help", no_argument, NULL, 'h'},
    {"version", no_argument, NULL, 'V'},
    {"dtype", required_argument, NULL, 't'},
    {"max-shard-size", required_argument, NULL, 's'},
    {0},
};

/* A URL may hold a password or a signed query. */
static const char *without_secrets(const char *argument)
{
    return strstr(argument, "://") != NULL ? "<URL>" : argument;
}

__attribute__((format(printf, 1, 2))) static int misuse(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fputs("tensorferry: ", stderr);
    vfprintf(stderr, format, arguments);
    fprintf(stderr, "\n%s", usage);
    va_end(arguments);
    return CLI_MISUSED;
}

static int run_bench(const cli_arguments *arguments)
{
    bench_request request = {
        .folder = arguments->folder != NULL ? arguments->folder : "/var/tmp",
        .as_json = arguments->json,
        .names = arguments->operands,
        .name_count = arguments->operand_count,
    };
    for (int i = 0; i < request.name_count; i++) {
        if (!bench_exists(request.names[i])) {
            misuse("there is no benchmark \"%s\": choose from the list below", request.names[i]);
            bench_list(stderr);
            return CLI_MISUSED;
        }
    }
    const int status = cli_find_device(arguments->device, &request.device);
    if (status == CLI_OK)
        bench_run(&request);
    return status;
}

typedef struct command {
    const char *name;
    int (*run)(const cli_arguments *arguments);
    int fewest_operands;
    int most_operands;
    const char *options;  /* their letters in the table above */
    const char *operands; /* for messages */
} command;

static const command commands[] = {
    {"info", cli_info, 0, 0, "j", "only options"},
    {"inspect", cli_inspect, 1, 1, "j", "a PATH"},
    {"load", cli_load, 1, 1, "jdvrt", "a PATH"},
    {"convert", cli_convert, 2, 2, "jts", "a PATH and an OUT"},
    {"bench", run_bench, 0, INT_MAX, "jdf", "names"},
};

static bool parse_read_mode(const char *text, ferry_read_mode *mode)
{
    static const char *const names[] = {
        [FERRY_READ_AUTO] = "auto",
        [FERRY_READ_BUFFERED] = "buffered",
        [FERRY_READ_DIRECT] = "direct",
    };
    for (*mode = FERRY_READ_AUTO; *mode <= FERRY_READ_DIRECT; ++*mode) {
        if (strcmp(text, names[*mode]) == 0)
            return true;
    }
    return false;
}

static bool parse_float_dtype(const char *text, ferry_dtype *dtype)
{
    return ferry_dtype_get(text, dtype, NULL) == FERRY_OK && ferry_dtype_is_float(*dtype);
}

static int dispatch(cli_arguments *arguments, const bool given[UCHAR_MAX + 1])
{
    if (arguments->operand_count == 0)
        return misuse("no command was given");
    const char *name = *arguments->operands++;
    arguments->operand_count--;

    for (const command *c = commands; c < commands + sizeof(commands) / sizeof(*c); c++) {
        if (strcmp(name, c->name) != 0)
            continue;
        for (const struct option *o = options; o->name != NULL; o++) {
            if (given[o->val] && strchr(c->options, o->val) == NULL)
                return misuse("%s does not take --%s", name, o->name);
        }
        if (arguments->operand_count < c->fewest_operands)
            return misuse("%s needs %s", name, c->operands);
        if (arguments->operand_count > c->most_operands)
            return misuse("unexpected argument \"%s\": %s takes %s",
                          without_secrets(arguments->operands[c->most_operands]), name,
                          c->operands);
        return c->run(arguments);
    }
    return misuse("there is no command \"%s\"", without_secrets(name));
}

static int run(int argc, char **argv)
{
    cli_arguments arguments = {0};
    bool given[UCHAR_MAX + 1] = {false};
    // NOLINTNEXTLINE(concurrency-mt-unsafe)
    for (int letter = 0; (letter = getopt_long(argc, argv, "h", options, NULL)) != -1;) {
        given[letter] = true;
        if (letter == 'd')
            arguments.device = optarg;
        else if (letter == 'f')
            arguments.folder = optarg;
        else if (letter == 'r' && !parse_read_mode(optarg, &arguments.read_mode))
            return misuse("--read takes auto, buffered or direct, not \"%s\"", optarg);
        else if (letter == 's' && ferry_size_parse(optarg, &arguments.max_shard_bytes, NULL))
            return misuse("--max-shard-size takes a size such as 5GB, not \"%s\"", optarg);
        else if (letter == 't' && !parse_float_dtype(optarg, &arguments.float_dtype))
            return misuse("--dtype takes float16, bfloat16, float32, float64, float8_e4m3fn or "
                          "float8_e5m2, not \"%s\"",
                          optarg);
    }
    if (given['?']) { /* getopt_long() has said what is wrong */
        fputs(usage, stderr);
        return CLI_MISUSED;
    }
    if (given['h']) {
        printf("%s%s", usage, help);
        bench_list(stdout);
        return CLI_OK;
    }
    if (given['V']) {
        printf("tensorferry %s\n", ferry_version());
        return CLI_OK;
    }
    arguments.verify = given['v'];
    arguments.json = given['j'];
    arguments.operands = argv + optind;
    arguments.operand_count = argc - optind;
    return dispatch(&arguments, given);
}

int main(int argc, char **argv)
{
    const int status = run(argc, argv);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return status;
    perror("tensorferry: cannot write the report");
    return CLI_FAILED;
}
