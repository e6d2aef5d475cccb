#include "print.h"

#include <stdio.h>

rlxResult_t print_settings(void)
{
    int count = 0;
    rlxResult_t result = rlxGetSettingCount(&count);

    printf("\nSettings\n");
    for (int i = 0; i < count; i++) {
        rlxSettingInfo_t s = {.size = sizeof s};
        const rlxResult_t verdict = rlxGetSettingInfo(i, &s);

        if (!s.name)
            return verdict;
        const char *fallback = *s.defaultValue ? s.defaultValue : "unset";
        if (s.value)
            printf("  %s = %s (%sdefault: %s)\n", s.name, s.value,
                   verdict == rlxSuccess ? "" : "INVALID; ", fallback);
        else
            printf("  %s (default: %s)\n", s.name, fallback);
        printf("      %s\n      Accepts: %s\n", s.help, s.accepts);
        if (verdict != rlxSuccess)
            result = verdict;
    }
    return result;
}

static void print_cell(const char *text, const char *quote)
{
    printf(" ");
    if (text && *text) {
        printf("%s", quote);
        for (; *text; text++)
            printf(*text == '|' ? "\\%c" : "%c", *text);
        printf("%s ", quote);
    }
    printf("|");
}

rlxResult_t print_settings_markdown(void)
{
    int count = 0;
    const rlxResult_t result = rlxGetSettingCount(&count);

    printf("| Variable | `rlxConfig_t` field | Default | Accepts | Meaning |\n");
    printf("|---|---|---|---|---|\n");
    for (int i = 0; i < count; i++) {
        rlxSettingInfo_t s = {.size = sizeof s};
        const rlxResult_t verdict = rlxGetSettingInfo(i, &s);

        if (!s.name)
            return verdict;
        printf("|");
        print_cell(s.name, "`");
        print_cell(s.configField, "`");
        print_cell(s.defaultValue, "`");
        print_cell(s.accepts, "");
        print_cell(s.help, "");
        printf("\n");
    }
    return result;
}
